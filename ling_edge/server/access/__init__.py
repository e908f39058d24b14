"""Decides who may use the server, and tells browsers which pages may read its answers."""
