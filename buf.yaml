version: v2
modules:
  - path: proto
lint:
  use: [STANDARD]
  # Streams carry frames in both directions, which are no requests and responses.
  except: [RPC_REQUEST_STANDARD_NAME, RPC_RESPONSE_STANDARD_NAME, RPC_REQUEST_RESPONSE_UNIQUE]
breaking:
  # Names count too: plan.json is the JSON form of a message, and a call's path holds its name.
  use: [FILE]
