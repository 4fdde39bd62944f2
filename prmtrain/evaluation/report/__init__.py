"""Results for people to read: tables for the terminal, and HTML pages that need no network and run no script."""
