"""The board family: a recurrent memory of 64 slots, and a transformer over those slots."""
