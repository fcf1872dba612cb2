"""Plain data and protocols that every other layer shares. Imports only the standard library."""
