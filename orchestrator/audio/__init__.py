"""Speech to text: from an uploaded file, through windows that a Whisper model can take, to timed segments."""
