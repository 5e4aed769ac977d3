"""Results that are made from feeds and stored: calculations and exports."""
