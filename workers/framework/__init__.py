"""The extension points, the profiles that enable plugins, and the registry that finds them."""
