"""HTTP only. Handlers translate; the operations that they call own the rules."""
