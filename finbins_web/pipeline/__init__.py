"""Imports, exports and changes of scheme, which span the apps below this one."""
