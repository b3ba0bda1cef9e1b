"""Decoding images, and bringing their values to 8 bits."""
