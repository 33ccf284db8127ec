"""What APIs share that are dialects of chat: they differ from it only on the wire."""
