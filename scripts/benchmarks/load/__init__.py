"""The clients. They check what they receive, and cost as little as they can."""
