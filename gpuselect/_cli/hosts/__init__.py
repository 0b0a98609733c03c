"""What --hosts shows, and the agent that answers for each host."""
