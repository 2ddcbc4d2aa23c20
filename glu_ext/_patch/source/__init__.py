"""From a function to statements of one operation each, and back."""
