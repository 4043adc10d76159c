version: v2
modules:
  - path: api
    lint:
      # The comments are the reference.
      use: [STANDARD, COMMENT_SERVICE, COMMENT_RPC]
      except:
        # RPCs return the resource itself, so that the API and `--json` share one shape.
        - RPC_REQUEST_RESPONSE_UNIQUE
        - RPC_REQUEST_STANDARD_NAME
        - RPC_RESPONSE_STANDARD_NAME
  - path: internal/wire
    lint:
      use: [STANDARD]
      except:
        # The private schema sits beside its Go package.
        - PACKAGE_DIRECTORY_MATCH
  - path: nodeagent/nomaddriver/internal/plugpb
    lint:
      use: [STANDARD]
      except: [PACKAGE_DIRECTORY_MATCH]
