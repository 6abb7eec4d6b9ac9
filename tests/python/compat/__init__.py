"""What holds today's code to the formats of earlier releases."""
