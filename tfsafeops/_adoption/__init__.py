"""Safety for programs that never call the library themselves."""
