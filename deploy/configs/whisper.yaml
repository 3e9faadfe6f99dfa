# Speech to text, at /v1/audio/transcriptions. Context workers run the encoder, and generation workers decode.
model: openai/whisper-small
served_model_name: [whisper-1, openai/whisper-small]    # the first is what OpenAI's clients ask for
device: auto            # on a GPU machine write cuda, so that a broken driver is an error

context_servers:
  num_instances: 1
  max_batch_size: 8
generation_servers:
  num_instances: 1
  max_batch_size: 64    # a beam search counts once
