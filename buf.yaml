version: v2
modules:
  - path: api
    breaking:
      use: [FILE]
    lint:
      # The comments are the reference.
      use: [STANDARD, COMMENT_SERVICE, COMMENT_RPC]
      except:
        # RPCs return the resource itself, so that the API and `--json` share one shape.
        - RPC_REQUEST_RESPONSE_UNIQUE
        - RPC_REQUEST_STANDARD_NAME
        - RPC_RESPONSE_STANDARD_NAME
  - path: internal/wire
    # Stored files and daemons of other releases have these messages, some of them as JSON.
    breaking:
      use: [PACKAGE]
    lint:
      use: [STANDARD]
      except:
        # The private schema sits beside its Go package.
        - PACKAGE_DIRECTORY_MATCH
  - path: nodeagent/nomaddriver/internal/plugpb
    lint:
      use: [STANDARD]
      except: [PACKAGE_DIRECTORY_MATCH]
