# One session, which runs a script to its end. docs/nomad.md describes every part.
#
#   nomad job run -namespace acme deploy/nomad/batch.nomad.hcl
#   nomad alloc logs -namespace acme -job report

variable "pool" {
  description = "A pool of the tenant that the job's namespace belongs to."
  default     = "acme/support"
}

job "report" {
  type = "batch"

  group "agent" {
    # Without this, Nomad may first try nodes that have no room.
    constraint {
      attribute = "${attr.driver.bulkhead.free_cores}"
      operator  = ">="
      value     = "1"
    }

    restart {
      attempts = 0
      mode     = "fail"
    }

    # A node that refuses the session fails the allocation, and this is what tries another.
    reschedule {
      attempts       = 3
      interval       = "1h"
      delay          = "5s"
      delay_function = "constant"
    }

    task "agent" {
      driver = "bulkhead"

      config {
        pool    = var.pool
        command = "sh"
        args    = ["/local/report.sh"]
      }

      # This is how Bulkhead learns the job's namespace, and so its tenant. It stays out of the guest.
      identity {
        name = "bulkhead"
        aud  = ["bulkhead"]
        file = true
        ttl  = "1h"
      }

      env {
        TOPIC = "open tickets"
      }

      template {
        destination = "local/report.sh"
        data        = <<-SCRIPT
          echo "A report on $TOPIC, from session $(hostname)"
          echo "Its kernel is $(uname -r)" >&2
        SCRIPT
      }

      # Only Nomad counts these. The pool decides the size of the VM.
      resources {
        cpu    = 100
        memory = 128
      }
    }
  }
}
