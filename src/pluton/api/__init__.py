"""The functions and classes that `pluton` exports, with one module for each command."""
