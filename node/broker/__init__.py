"""What a master does, in no protocol's words."""
