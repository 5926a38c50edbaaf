"""The versions of what users store, and every migration from an older one."""
