"""Write a user's table back, with columns added and nothing else changed."""
