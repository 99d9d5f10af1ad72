"""The server behind `shardwise serve`, which speaks the API of OpenAI."""
