"""A saved run as a predictor or an exported model. It imports no trainer."""
