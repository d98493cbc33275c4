"""The array libraries. Each derives from base.py, and registry.py finds an array's; none imports the registry."""
