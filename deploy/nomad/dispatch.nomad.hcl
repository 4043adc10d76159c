# One session for each dispatch, confined to the ticket that it is dispatched for.
#
#   nomad job run -namespace acme deploy/nomad/dispatch.nomad.hcl
#   echo "Draft a reply" | nomad job dispatch -namespace acme -meta ticket=41 -meta user=customer-7 ticket -

variable "agent" {
  description = "The shell command that does the work."
  default     = "echo \"Ticket $NOMAD_META_ticket: $(cat /local/prompt.txt)\""
}

job "ticket" {
  type = "batch"

  parameterized {
    payload       = "required"
    meta_required = ["ticket", "user"]
  }

  group "agent" {
    constraint {
      attribute = "${attr.driver.bulkhead.sensitivity}"
      value     = "internal"
    }

    constraint {
      attribute = "${attr.driver.bulkhead.free_cores}"
      operator  = ">="
      value     = "1"
    }

    restart {
      attempts = 0
      mode     = "fail"
    }

    # Nomad cannot tell a node's refusal from a command that failed, and tries again after either.
    reschedule {
      attempts       = 3
      interval       = "1h"
      delay          = "5s"
      delay_function = "constant"
    }

    task "agent" {
      driver = "bulkhead"

      config {
        pool    = "acme/support"
        command = "sh"
        args    = ["-c", var.agent]

        # Whom the agent acts for, and what {ticket} stands for in the paths of the pool's tools.
        user = "${NOMAD_META_user}"
        params = {
          ticket = "${NOMAD_META_ticket}"
        }
      }

      identity {
        name = "bulkhead"
        aud  = ["bulkhead"]
        file = true
        ttl  = "1h"
      }

      # The guest has it as /local/prompt.txt.
      dispatch_payload {
        file = "prompt.txt"
      }

      resources {
        cpu    = 100
        memory = 128
      }
    }
  }
}
