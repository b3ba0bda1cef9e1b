"""The job as frozen models, reading and overriding it, and the user's `module:name` targets."""
