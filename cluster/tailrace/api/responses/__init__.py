"""OpenAI's Responses API, and its stored responses."""
