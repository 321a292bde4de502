package tensorfile

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
)

// replace writes a file beside path and renames it, so that path is at all times the old file or the new one, whole.
func replace(path string, write func(io.Writer) error) error {
	path, err := followLinks(path)
	if err != nil {
		return err
	}
	draft, err := writeBeside(path, write)
	if err != nil {
		return err
	}
	if err := rename(draft, path); err != nil {
		return errors.Join(err, os.Remove(draft))
	}
	return nil
}

// writeBeside makes a file to take the place of path, with the mode and the owner of what is there.
func writeBeside(path string, write func(io.Writer) error) (draft string, err error) {
	old, err := os.Stat(path)
	if err == nil && !old.Mode().IsRegular() {
		return "", fmt.Errorf("%s is not a plain file", path)
	}
	mode := os.FileMode(0o666)
	if old != nil {
		mode = old.Mode().Perm()
	}
	file, err := os.OpenFile(path+"."+rand.Text()[:8]+".partial", os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return "", err
	}
	if old != nil {
		keepOwner(file, old)
		_ = file.Chmod(old.Mode()) // to undo the umask; some file systems have no modes
	}
	if err := errors.Join(write(file), file.Sync(), file.Close()); err != nil {
		return "", errors.Join(err, os.Remove(file.Name()))
	}
	return file.Name(), nil
}

// rename makes the new name outlast a power cut, on the systems that allow it.
func rename(from, to string) error {
	if err := os.Rename(from, to); err != nil {
		return err
	}
	if folder, err := os.Open(filepath.Dir(to)); err == nil {
		_, _ = folder.Sync(), folder.Close()
	}
	return nil
}

// followLinks returns the name that path finally stands for, even if no file has it yet.
func followLinks(path string) (string, error) {
	const mostLinks = 255
	for range mostLinks {
		if !isLink(path) {
			return path, nil
		}
		target, err := os.Readlink(path)
		if err != nil {
			return "", err
		}
		if !filepath.IsAbs(target) {
			// Not filepath.Join, which would cancel ".." against a folder that is itself a link.
			folder, _ := filepath.Split(path)
			target = folder + target
		}
		path = target
	}
	return "", errors.New("its links form a loop")
}

func isLink(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.Mode()&os.ModeSymlink != 0
}
