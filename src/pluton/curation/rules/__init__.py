"""Built-in and user-defined rules that check one chat."""
