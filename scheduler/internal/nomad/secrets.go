package nomad

import (
	"cmp"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	nomadapi "github.com/hashicorp/nomad/api"

	pb "github.com/bulkhead-fleet/bulkhead/api/bulkhead/v1"
)

var (
	taskDirs = strings.NewReplacer("${NOMAD_TASK_DIR}", "local", "${NOMAD_SECRETS_DIR}", "secrets")
	// quoted matches the comments and strings in a template's action.
	quoted = regexp.MustCompile(`(?s)/\*.*?\*/|"(?:[^"\\]|\\.)*"|` + "`[^`]*`")
	// secretCall matches the functions that give a Nomad variable, a secret from Vault or a private key.
	secretCall = regexp.MustCompile(`(?:^|[^\w.$])(nomadVar|secret|pkiCert|caLeaf)\b`)
)

// secretStanzas names the parts of a task by which Nomad hands it secrets. Those would be in its
// environment, command or files, which the log keeps unencrypted and the guest reads. Only the job
// says so: the driver sees values, and not where they came from.
func secretStanzas(task *nomadapi.Task, files []*pb.File) (found []string) {
	for _, secret := range task.Secrets {
		found = append(found, fmt.Sprintf("has the secret block %q", secret.Name))
	}
	for _, template := range task.Templates {
		if why := whySecret(template, files); why != "" {
			found = append(found, fmt.Sprintf("has a template for %q %s", valueOf(template.DestPath), why))
		}
	}
	return found
}

func whySecret(template *nomadapi.Template, files []*pb.File) string {
	if strings.HasPrefix(inTaskDir(valueOf(template.DestPath)), "/secrets/") {
		return "in the secrets directory"
	}
	text := valueOf(template.EmbeddedTmpl)
	if source := valueOf(template.SourcePath); source != "" {
		at := slices.IndexFunc(files, func(file *pb.File) bool { return file.GetPath() == inTaskDir(source) })
		if at < 0 {
			return "whose source is not in local/, and so cannot be checked"
		}
		text = string(files[at].GetContent())
	}
	for _, rest := range strings.Split(text, cmp.Or(valueOf(template.LeftDelim), "{{"))[1:] {
		action, _, _ := strings.Cut(quoted.ReplaceAllString(rest, " "), cmp.Or(valueOf(template.RightDelim), "}}"))
		if call := secretCall.FindStringSubmatch(action); call != nil {
			return "that calls " + call[1]
		}
	}
	return ""
}

func inTaskDir(name string) string { return path.Join("/", taskDirs.Replace(name)) }
