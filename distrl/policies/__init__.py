"""A trained policy: its file, acting, scoring, filming and export."""
