"""Ray: connect, train, sweep. Ray is imported late, once a local cluster's settings are in the environment."""
