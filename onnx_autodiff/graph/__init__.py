"""Models as data: reading, writing, walking and editing them."""
