"""`mpdl serve`: an OpenAI-style API and a chat page over one continuously batched decoder."""
