"""Labels for lines of Python, by mutation testing."""
