"""A yacs config, a LazyConfig, a project's trainer class or a hub model, behind one `Builder`."""
