package finetune

import (
	"cmp"
	"fmt"
	"slices"
)

// ignored is the target of a position that is not trained on.
const ignored = -100

// An example is a tokenizer.Example in less memory. Each id but the last takes a position of a row, with the next as its target.
type example struct {
	ids    []int32
	train  []bool
	isText bool // so it may go on in another row
}

func (x example) positions() int { return max(0, len(x.ids)-1) }

func (x example) slice(from, to int) example {
	return example{x.ids[from:to], x.train[from:to], x.isText}
}

// trimmed drops what follows the last target, which no loss depends on.
func (x example) trimmed() example {
	end := len(x.ids)
	for end > 0 && !x.train[end-1] {
		end--
	}
	return x.slice(0, end)
}

// keepAnswers stops training on the runs of tokens that are not wanted.
func (x example) keepAnswers(wanted []bool) error {
	answers, before := 0, false
	for i, train := range x.train {
		if train && !before {
			answers++
		}
		x.train[i], before = train && answers <= len(wanted) && wanted[answers-1], train
	}
	if answers != len(wanted) {
		return fmt.Errorf("the chat template writes %d answers as %d, so none can be left out", len(wanted), answers)
	}
	return nil
}

// fit makes the examples fit rows of some length, and counts what that took.
func fit(examples []example, length int, counts *Report) (fitted []example) {
	for _, whole := range examples {
		whole = whole.trimmed()
		first := whole.slice(0, min(len(whole.ids), length+1)).trimmed()
		counts.Examples++
		switch {
		case first.positions() == 0:
			counts.Dropped++
		case whole.positions() <= length:
			fitted = append(fitted, whole)
		case !whole.isText:
			counts.Cut++
			fitted = append(fitted, first)
		default:
			counts.Split++
			for from := 0; from < whole.positions(); from += length {
				fitted = append(fitted, whole.slice(from, min(len(whole.ids), from+length+1)))
			}
		}
	}
	return fitted
}

// A row is the examples that go through the model side by side.
type row []example

func (r row) positions() (n int) {
	for _, x := range r {
		n += x.positions()
	}
	return n
}

func (r row) targets() (n int) {
	for _, x := range r {
		for _, train := range x.train[1:] {
			if train {
				n++
			}
		}
	}
	return n
}

// write fills in one row of the model's inputs. The padding is a document of its own.
func (r row) write(ids, targets, documents []int) {
	for i := range ids {
		ids[i], targets[i], documents[i] = 0, ignored, len(r)
	}
	at := 0
	for document, x := range r {
		for i := range x.positions() {
			ids[at], documents[at] = int(x.ids[i]), document
			if x.train[i+1] {
				targets[at] = int(x.ids[i+1])
			}
			at++
		}
	}
}

// pack takes the longest example first, and puts each in the fullest row that has room for it.
func pack(examples []example, length int) (rows []row) {
	examples = slices.Clone(examples)
	slices.SortStableFunc(examples, func(a, b example) int { return cmp.Compare(b.positions(), a.positions()) })
	withRoom := map[int][]int{} // the rows, by their free positions
	var rooms []int             // its keys, in order
	for _, x := range examples {
		chosen, room := len(rows), length
		if i, _ := slices.BinarySearch(rooms, x.positions()); i < len(rooms) {
			room = rooms[i]
			chosen, withRoom[room] = withRoom[room][0], withRoom[room][1:]
			if len(withRoom[room]) == 0 {
				rooms = slices.Delete(rooms, i, i+1)
			}
		} else {
			rows = append(rows, nil)
		}
		rows[chosen], room = append(rows[chosen], x), room-x.positions()
		withRoom[room] = append(withRoom[room], chosen)
		if i, found := slices.BinarySearch(rooms, room); !found {
			rooms = slices.Insert(rooms, i, room)
		}
	}
	return rows
}
