package host

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"k8s.io/utils/cpuset"
)

const (
	cpuDir  = "sys/devices/system/cpu"
	nodeDir = "sys/devices/system/node"

	// maxFileBytes is well above the longest list of maxCPUs.
	maxFileBytes = 64 << 10
)

func readText(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxFileBytes+1))
	if err != nil {
		return "", err
	}
	if len(data) > maxFileBytes {
		return "", fmt.Errorf("%s is larger than %d bytes", path, maxFileBytes)
	}
	// Some kernels end a file with a NUL.
	return strings.Trim(string(data), " \t\r\n\x00"), nil
}

// numbered returns, in ascending order, each N for which dir has an entry named prefix + N. A
// missing directory has none.
func numbered(dir, prefix string) ([]int, error) {
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var numbers []int
	for _, entry := range entries {
		suffix, ok := strings.CutPrefix(entry.Name(), prefix)
		if n, err := strconv.Atoi(suffix); ok && err == nil && n >= 0 {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return slices.Compact(numbers), nil
}

func numberedDir(dir, prefix string, n int) string {
	return filepath.Join(dir, prefix+strconv.Itoa(n))
}

// readSet reads a set of CPUs from the first of the files that exists. The kernel writes a set as
// a list where the file's name ends in "list", and otherwise as a mask.
func readSet(dir string, files ...string) (cpuset.CPUSet, error) {
	for _, file := range files {
		path := filepath.Join(dir, file)
		text, err := readText(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return cpuset.New(), err
		}
		parse := parseMask
		if strings.HasSuffix(file, "list") {
			parse = parseList
		}
		set, err := parse(text)
		if err != nil {
			return cpuset.New(), fmt.Errorf("%s: %w", path, err)
		}
		return set, nil
	}
	return cpuset.New(), fmt.Errorf("%s: %w", filepath.Join(dir, files[0]), fs.ErrNotExist)
}

// parseList reads "0-3,8".
func parseList(text string) (cpuset.CPUSet, error) {
	// The parser expands ranges, so their ends are checked first.
	for _, end := range strings.FieldsFunc(text, func(r rune) bool { return r == ',' || r == '-' }) {
		if cpu, err := strconv.Atoi(end); err != nil || cpu >= maxCPUs {
			return cpuset.New(), fmt.Errorf("%.20q is not a CPU number below %d", end, maxCPUs)
		}
	}
	return cpuset.Parse(text)
}

// parseMask reads "ff,0000010f": 32-bit words in hexadecimal, the most significant first.
func parseMask(text string) (cpuset.CPUSet, error) {
	const wordBits = 32
	var cpus []int
	words := strings.Split(text, ",")
	slices.Reverse(words)
	for i, word := range words {
		bits, err := strconv.ParseUint(word, 16, wordBits)
		if err != nil {
			return cpuset.New(), fmt.Errorf("%.20q is not part of a CPU mask", word)
		}
		for bit := range wordBits {
			if bits>>bit&1 == 1 {
				cpus = append(cpus, i*wordBits+bit)
			}
		}
	}
	return cpuset.New(cpus...), nil
}
