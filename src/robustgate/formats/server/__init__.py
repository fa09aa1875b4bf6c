"""Format `server`: a policy behind a websocket, in the protocol of openpi or of vla-eval."""
