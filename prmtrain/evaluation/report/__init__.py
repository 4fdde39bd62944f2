"""Results for people: the table in the terminal, and one HTML file that needs no network and runs no script."""
