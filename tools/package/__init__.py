"""Install the package as users do, outside the checkout, and use it."""
