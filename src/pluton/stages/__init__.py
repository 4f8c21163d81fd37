"""The stage classes, with one module per `kind`."""
