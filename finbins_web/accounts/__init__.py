"""Users, groups and login."""
