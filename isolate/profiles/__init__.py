"""Security profiles as readable data, and the code that loads them."""
