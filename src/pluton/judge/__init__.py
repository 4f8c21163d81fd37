"""Language models as judges of chats."""
