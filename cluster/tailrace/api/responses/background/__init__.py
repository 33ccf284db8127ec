"""Responses that go on without their client, and that any router can take over."""
