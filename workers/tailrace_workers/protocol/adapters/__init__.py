"""LoRA adapters as the front end and the ranks both read them."""
