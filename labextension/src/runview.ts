import { button, element, setText } from './dom';
import { facts, note, stateOf, SYMBOLS } from './format';
import { Link } from './link';
import { isFinished, Run } from './schema';

/** One run, as a badge or a row. It is changed in place: a button that is replaced loses a click. */
export class RunView {
  readonly node: HTMLElement;
  private number = -1;
  private readonly symbol = element('span', 'symbol');
  private readonly state = element('span', 'state');
  private readonly facts = element('span', 'facts');
  private readonly progress = element('progress', 'progress');
  private readonly note = element('span', 'note');
  private readonly cancel = button('cancel', 'Cancel', () => this.link.send({ type: 'cancel', run: this.number }));

  constructor(
    private readonly link: Link,
    kind: 'badge' | 'row',
    private readonly name: HTMLElement = element('span', 'name')
  ) {
    this.symbol.ariaHidden = 'true';
    const pill = element('span', 'pill', this.symbol, this.state);
    this.node = element('div', kind, pill, name, this.facts, this.progress, this.note, this.cancel);
  }

  show(run: Run): void {
    const state = stateOf(run);
    const [done, total] = run.progress ?? [0, null];
    this.number = run.number;
    this.node.dataset.state = state;
    setText(this.symbol, SYMBOLS[state]);
    setText(this.state, state);
    setText(this.name, run.name);
    setText(this.facts, facts(run, this.link.devices, this.link.now));
    this.facts.title = this.facts.textContent;
    setText(this.note, note(run));
    this.note.title = note(run) + (run.hint ? `. To avoid it: ${run.hint}` : '');
    this.progress.hidden = !total || isFinished(run);
    this.progress.value = total ? done / total : 0;
    this.cancel.hidden = isFinished(run);
    this.cancel.disabled = run.state === 'stopping';
    this.cancel.ariaLabel = `Cancel ${run.name}`;
  }
}
