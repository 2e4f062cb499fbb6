"""Small Flower apps in the shapes that people use. Each module has a `client` and a `server`."""
