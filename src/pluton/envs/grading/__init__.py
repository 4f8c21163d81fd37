"""Answer extraction and text utilities that rule-based graders share."""
