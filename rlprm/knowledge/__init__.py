"""Knowledge bases, reports and retrieval over them."""
