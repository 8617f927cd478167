"""Model directories, the plug-in registry, and format migrations."""
