"""What people look at: the console, wandb, and the report."""
